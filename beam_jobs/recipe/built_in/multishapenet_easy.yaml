description: MultiShapeNet-Easy, one example for each camera, from the sunds folder msn_easy_frames
source: sunds_frames
dataset: null  # Picks one, as name[/config][:version], from a folder that holds several.
cameras: null  # All of them, or a list of names.
splits: [train, validation]
dialect: isa
preprocess: subtract_one_from_segmentations|central_crop(height=240, width=240)|resize_small(128)
online: tfds_image_to_tfds_video|video_from_tfds
stored_batch: 32
expected:
  examples: {train: null, validation: null}
