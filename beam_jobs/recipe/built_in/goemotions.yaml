description: GoEmotions' Reddit comments with 28 emotion labels, from train.tsv, dev.tsv and test.tsv
source: goemotions
labels: [
  admiration, amusement, anger, annoyance, approval, caring, confusion, curiosity, desire, disappointment,
  disapproval, disgust, embarrassment, excitement, fear, gratitude, grief, joy, love, nervousness, optimism,
  pride, realization, relief, remorse, sadness, surprise, neutral,
]
features: both  # Or bytes, projection, none.
# seq_flow_config: go_emotion_prado.txt
# max_seq_len: 128
# feature_size: 512
online: text_features|expand_projection
expected:
  examples: {train: 43410, validation: 5426, test: 5427}
