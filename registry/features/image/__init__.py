"""The image feature type, with its decoding and augmentation."""
