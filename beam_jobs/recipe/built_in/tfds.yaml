description: Any prepared TensorFlow Datasets folder, in TFRecord, ArrayRecord or Parquet shards
source: tfds
dataset: null  # Picks one, as name[/config][:version], from a folder that holds several.
columns: null  # All features, or a list of those to store.
features: null  # Renames features or reads them another way, as in the tfrecord recipe.
key_feature: null  # A feature that names each row; by default keys are <split>:<number>.
dialect: isa
