description: DeepMind's CLEVR with masks, cropped and split as ISA does, from clevr_with_masks_train.tfrecords
source: multi_object
dataset: clevr_with_masks
image_size: [240, 320]
validation_examples: 100  # The first records of the file.
train_examples: null  # All the rest.
attributes: false  # true, or a list of x, y, z, pixel_coords, rotation, size, material, shape, color, visibility.
dialect: isa
preprocess: top_left_crop(top=29, left=64, height=192)|resize_small(128)
online: tfds_image_to_tfds_video|video_from_tfds
stored_batch: 32
expected:
  examples: {train: 99900, validation: 100}
