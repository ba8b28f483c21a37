description: Any binary files whose records have one length, with a dtype and shape for each field
source: fixed_length
header_bytes: 0
footer_bytes: 0
record_bytes: null  # By default, where the last field ends.
# MNIST, whose labels are in a second file, takes header_bytes: 16 and:
# fields:
#   image: {dtype: uint8, shape: [28, 28, 1]}
# paired:
#   - replace: [images-idx3, labels-idx1]
#     header_bytes: 8
#     fields:
#       label: {dtype: uint8, store_as: int32}
compression: auto
