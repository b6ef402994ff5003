"""The sizes at which a mask on attention's scores takes effect. The compiler and the kernels must agree on them."""

MASKING = -1e4  # a score this far below another gets no weight
ABSORBING = -1e8  # added to this, all scores are equal in float32
