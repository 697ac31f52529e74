# AdamW with a cosine schedule. Its values are the schema's own.
