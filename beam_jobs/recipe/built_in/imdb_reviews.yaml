description: IMDB movie reviews labelled neg or pos, from aclImdb_v1.tar.gz or its folder
source: imdb_reviews
labels: [neg, pos]
features: both  # Or bytes, projection, none.
training_splits: [train, unsupervised]
# max_seq_len: 128
# feature_size: 512
online: text_features|expand_projection
expected:
  examples: {train: 25000, test: 25000, unsupervised: 50000}
