description: CSV, TSV, JSON, Parquet, Arrow or NumPy files, or a Hugging Face dataset, of text, numbers or images
source: table
# Columns named key, text, image, label and split play those roles unless you name others:
# key_column: id
# text_column: review
# image_column: path
# label_column: sentiment
# split_column: fold
# labels: [negative, positive]  # The classes in order. By default, the label column's values, sorted.
# columns: [stars, year]  # Other columns to keep. By default, all.
# config: en  # Of a Hugging Face dataset that has several.
missing: error  # Or drop, to count rows with a missing value as filtered.
features: bytes  # Of the text. Or projection, both, none.
online: text_features|expand_projection
