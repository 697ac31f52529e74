# For tables: trees and networks with five folds each, cheap and strong first, and their ensemble.
ensemble: 50
portfolio:
  - model=boosted_trees
  - model=realmlp
  - model=boosted_trees model.extra_trees=true model.num_leaves=128 model.min_data_in_leaf=3
  - model=tabm
  - model=boosted_trees model.num_leaves=6 model.feature_fraction=0.4
  - model=mlp
