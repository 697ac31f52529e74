# For tables: trees and networks with five folds each, cheap and strong first, and their ensemble.
ensemble: 50
portfolio:
  - model=boosted_trees
  - model=forecaster
  - model=forecaster model.width=128 hparams.dropout=0.1 hparams.weight_decay=0.1
  - model=realmlp model.width=128 model.frequency=0.3 hparams.learning_rate=0.01 hparams.auto_steps=1200 hparams.schedule=cosine hparams.warmup=0.05 hparams.weight_averaging=0.1
  - model=tabm model.shared=false model.width=64 hparams.auto_steps=900
  - model=boosted_trees model.extra_trees=true model.num_leaves=128 model.min_data_in_leaf=2
  - model=mlp hparams.auto_steps=1200
  - model=boosted_trees model.num_leaves=6 model.target_statistics=false
  - model=boosted_trees model.num_leaves=128 model.learning_rate=0.03 model.feature_fraction_bynode=0.25
  - model=linear hparams=tabular_auto hparams.auto_steps=600
  - model=boosted_trees model.extra_trees=true model.num_leaves=12 model.learning_rate=0.08 model.feature_fraction_bynode=1
  - model=realmlp hparams.learning_rate=0.008
  - model=tabm hparams.dropout=0.2
