"""Each dialect's ops by name. An entry takes the op's arguments and returns an `Op`, or a list of them."""

from prebatch.ops import colour, geometry, isa, masks, packed, s4l, scaling, text
from prebatch.ops.steps import Factory

SHARED: dict[str, Factory] = {
    "normalize": scaling.normalize,
    "to_uint8": scaling.ToUint8,
    "text_features": text.MakeTextFeatures,
    "expand_projection": text.ExpandProjection,
    "next_token_targets": packed.NextTokenTargets,
}

S4L: dict[str, Factory] = {
    "plain_preprocess": s4l.plain_preprocess,
    "0_to_1": lambda: s4l.value_range(0, 1),
    "-1_to_1": lambda: s4l.value_range(-1, 1),
    "value_range": s4l.value_range,
    "resize": s4l.resize,
    "resize_small": s4l.resize_small,
    "crop": s4l.crop,
    "central_crop": s4l.central_crop,
    "multi_crop": s4l.multi_crop,
    "inception_crop": s4l.inception_crop,
    "flip_lr": geometry.Flip,
    "hsvnoise": colour.HsvNoise,
    "to_gray": s4l.to_gray,
    "standardize": colour.Standardize,
    "rotate": s4l.Rotate,
    "copy_label": s4l.CopyLabel,
    "crop_inception_patches": s4l.crop_inception_patches,
    "inception_preprocess": s4l.inception_preprocess,
    "crop_inception_preprocess_patches": s4l.crop_inception_preprocess_patches,
}

ISA: dict[str, Factory] = {
    "tfds_image_to_tfds_video": isa.ImageToVideo,
    "sunds_to_tfds_video": isa.ImageToVideo,
    "video_from_tfds": isa.video_from_tfds,
    "top_left_crop": isa.top_left_crop,
    "central_crop": isa.central_crop,
    "resize": isa.resize,
    "resize_small": isa.resize_small,
    "crop_or_pad": isa.CropOrPad,
    "random_crop": isa.random_crop,
    "random_resized_crop": isa.random_resized_crop,
    "transform_depth": isa.TransformDepth,
    "sparse_to_dense_annotation": masks.SparseToDense,
    "subtract_one_from_segmentations": masks.SubtractOne,
    "delete_small_masks": masks.DeleteSmallMasks,
}

DIALECTS: dict[str, dict[str, Factory]] = {"s4l": SHARED | S4L, "isa": SHARED | ISA}
