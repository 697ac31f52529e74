# The size of the trees, their randomness and their regularisation, for model=boosted_trees.
space:
  model:
    learning_rate: tag(log, interval(0.02, 0.1))
    num_leaves: tag(log, int(interval(4, 128)))
    min_data_in_leaf: tag(log, int(interval(2, 64)))
    feature_fraction_bynode: interval(0.2, 1)
    path_smooth: tag(log, interval(0.1, 50))
    bagging_fraction: interval(0.6, 1)
    lambda_l2: tag(log, interval(1e-3, 10))
    extra_trees: choice(false, true)
