"""A reader for each format of source files: tables, arrays, images and text."""
