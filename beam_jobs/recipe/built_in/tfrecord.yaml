description: Any TFRecord files of tf.Examples, with features declared or inferred
source: tfrecord
# Inferred from a sample of the records, unless declared like this:
# features:
#   image: {key: image/encoded, dtype: image}
#   label: {key: image/class/label, dtype: int32}
#   tokens: {dtype: int32, shape: [-1]}
key_feature: null  # A feature that names each row; by default keys are <file>:<record number>.
# Splits follow the file names, unless given like this:
# files: {train: "part-0*", validation: "part-1*"}
compression: auto
dialect: s4l
