description: Waymo Open camera frames with instance masks, from ISA's records or raw v1 or v2 files
source: waymo_open
cameras: [front]  # Or front_left, front_right, side_left, side_right, all.
image_size: [128, 192]
drop_unlabelled: [validation]  # Raw frames that have no panoptic label.
drop_empty_masks: [validation]  # Frames whose mask has fewer than two distinct ids.
dialect: isa
preprocess:
  validation: delete_small_masks(threshold=0.01, max_instances_after=11)
online: tfds_image_to_tfds_video|video_from_tfds
stored_batch: 32
expected:
  examples: {train: 158081, validation: 1872}
