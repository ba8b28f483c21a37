description: Any text files, one example on each line
source: text_lines
encoding: utf-8
header_lines: 0  # Lines to skip at the top of each file.
drop_blank: false
# Splits follow the file names, unless given like this:
# files: {train: "part-0*", validation: "part-1*"}
compression: auto
