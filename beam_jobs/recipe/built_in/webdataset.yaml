description: WebDataset tars, or folders of 1.jpg with 1.txt, 1.cls or 1.json
source: webdataset
# Files that share a base name make one row. A picture becomes the column image,
# .txt text, .cls label and .json json. Name further files, or fields of the JSON:
# columns:
#   segmentations: seg.png
#   similarity: json.similarity
#   json: null  # Leaves a usual column out.
missing: error  # Or drop, to count samples that lack a file or a field as filtered.
dialect: s4l
# Photos of several sizes must be brought to one:
# preprocess: resize_small(256)|central_crop(256)
