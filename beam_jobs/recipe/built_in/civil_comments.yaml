description: Civil Comments with seven toxicity labels, from the v1.2 zip or Kaggle's three files
source: civil_comments
labels: [identity_attack, insult, obscene, severe_toxicity, sexual_explicit, threat, toxicity]
label_threshold: 0.5  # This share of raters, or more, is positive. Null keeps the shares.
features: both  # Or bytes, projection, none.
# seq_flow_config: civil_comments_prado.txt
# max_seq_len: 128
# feature_size: 512
# distortion_probability: 0.25
online: text_features|expand_projection
expected:
  examples: {train: 1804874, validation: 97320, test: 97320}
