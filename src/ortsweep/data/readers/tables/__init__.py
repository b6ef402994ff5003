"""Tables: files become cells (`formats`, `delimited`), cells become numbers (`cells`), and rows tensors (`schema`)."""
