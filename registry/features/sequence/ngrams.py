"""The text encoder `ngrams`: a bag of hashed word and character n-grams.

Words that share letters share weights, so it learns from few texts and reads unseen words.
"""

from __future__ import annotations

from tpuexp import Graph
from tpuexp.typing import Tensor

from ...lazy import keras, layers, ops, tf
from .tokens import MARK

IDS_PER_TOKEN = 20  # two word n-grams, and three character n-grams for each of six characters
_WORDS, _CHARACTERS = [1, 2], [3, 4, 5]
_BUCKETS_PER_WORD = 16
_FEWEST_BUCKETS, _MOST_BUCKETS = 2**12, 2**16

EXPLANATION = (
    "Keep the first `length` tokens. List them, then each two neighbours joined by U+001F, and "
    "then all runs of 3, of 4 and of 5 characters in the tokens joined by spaces, with a space at "
    "both ends. An n-gram's number is 1 plus FarmHash's Fingerprint64 of its UTF-8, modulo "
    "`buckets`. Cut the numbers to fit, or pad them with 0."
)


def buckets_for(words: int) -> int:
    """Each step updates the whole table, so a small vocabulary gets a small one."""
    return min(max(_BUCKETS_PER_WORD * words, _FEWEST_BUCKETS), _MOST_BUCKETS)


def hashed_ngrams(stored: tf.Tensor, length: int, buckets: int) -> tf.Tensor:
    """Convert stored tokens to the ids of their n-grams, followed by zeros."""
    tokens = tf.strings.split(stored, MARK)[:, :-1][:, :length]
    spaced = " " + tf.strings.reduce_join(tokens, axis=1, separator=" ") + " "
    characters = tf.strings.unicode_split(spaced, "UTF-8")
    parts = tf.strings.ngrams(tokens, _WORDS, MARK), tf.strings.ngrams(characters, _CHARACTERS, "")
    ngrams = tf.concat(parts, axis=1)
    ids = tf.cast(tf.strings.to_hash_bucket_fast(ngrams.values, buckets), tf.int32) + 1
    return ngrams.with_values(ids).to_tensor(shape=[None, length * IDS_PER_TOKEN])


def encode_ngrams(ids: Tensor, buckets: int, width: int, graph: Graph) -> Tensor:
    """Sum the n-grams' vectors, scaled as a count vector of unit length would be."""
    mask = ops.cast(ids > 0, "float32")
    counts = ops.maximum(ops.sum(mask, axis=1, keepdims=True), 1)
    shares = graph.dropout(mask) / ops.sqrt(counts)  # whole n-grams are dropped
    # An n-gram that training never saw should add nothing, but at exactly 0 a ReLU cannot learn.
    near_zero = keras.initializers.RandomUniform(-1e-3, 1e-3)
    vectors = layers.Embedding(buckets + 1, width, embeddings_initializer=near_zero)(ids)
    return layers.Dot(axes=1)([shares, vectors])
