"""The sizes at which a mask on attention's scores takes effect. The compiler and the kernels must agree on them."""

MASKING = -1e4  # a score this far below another gets no weight
ABSORBING = -1e8  # added to this, all scores are equal in float32

# An added mask lets the gradient through to the scores that it absorbs. The attribute `absorbs` gives its kind.
SAMPLES = "samples"  # it is alike for all queries, so that none of a sample's sees a key if one does not
EVENLY = "evenly"  # it has one filler, so that a query which sees no key weighs them all alike
UNEVENLY = "unevenly"

# Metadata of a graph that is to run unpadded, on texts in which `attention_mask` hides nothing but the padding.
WITHIN_TEXTS_KEY = "ortsweep.attends_within_texts"
WIDEST_HEAD = 256  # that the kernels for such texts take
