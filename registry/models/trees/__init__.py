"""`model=boosted_trees`: LightGBM trains the trees, and Keras layers predict with them."""
