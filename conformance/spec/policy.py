"""Every number by which a result is judged. `python scripts/reference.py` writes them into the docs.

tests/test_policy.py pins each with two kernels: a sound one that fails if the number is made tighter, and a faulty one
that passes if it is made looser. Read them as `policy.NAME`, so that those tests can change them.
"""

from typing import Annotated

# The budget, in multiples of the floor
WHOLE_LIMIT: Annotated[float, "The error of a whole tensor, as a multiple of its floor"] = 4
PART_LIMIT: Annotated[float, "The error of its worst row"] = 8
SHORTEST_ROW: Annotated[int, "Shorter rows are taken together until they hold so many elements"] = 32
ELEMENT_LIMIT: Annotated[float, "The error of a single element"] = 12
ELEMENTS_PER_EXCUSE: Annotated[int, "The draws underestimate about one element's own floor in so many"] = 10_000
HEAVY_TAIL: Annotated[float, "The further factor for one element among so many, where formulas cancel differently"] = 3

# Bias
BIAS_LIMIT: Annotated[float, "The mean error, in unit roundoffs of the mean magnitude. Truncation gives 0.72"] = 0.4
BIAS_OVER_DRAWS: Annotated[float, "The mean error, as a multiple of the largest that the draws have"] = 4
BIAS_SIGMAS: Annotated[float, "The mean error, in standard errors of the rows' or the columns' means"] = 6
BIAS_FEWEST_ROWS: Annotated[int, "With fewer rows, the rounding of their statistics looks like a bias"] = 16

# The floor
DRAWS: Annotated[int, "The imagined sound kernels behind a floor"] = 4
FEW_ELEMENTS: Annotated[int, "A tensor this small that fails narrowly is judged again, with `DRAWS` squared"] = 64
SCALAR_ROUNDINGS: Annotated[
    int, "The last roundings of a scalar. A mean rounds its sum, its count and their quotient"
] = 3
FP32_JITTER: Annotated[float, "The roundoffs by which fp32 sums in another order differ, at the least"] = 16
FP32_FUNCTION_ERROR: Annotated[float, "The roundoffs of an exponent, or of 1, that an fp32 function may lose"] = 8
LARGEST_SCORE: Annotated[float, "Past this, a log-sum-exp in fp32 is too coarse for a derived input to be fair"] = 2**16
ILL_CONDITIONED: Annotated[float, "A derived matrix is left out if rounding moves its solution by this share"] = 0.5
HEADROOM: Annotated[float, "The factor by which a derived input's true results must fit their dtype"] = 4
FLUSHED: Annotated[float, "The least floor. Kernels flush fp32's subnormals, and lose what they make of them"] = 1e-34
ZERO_GRADIENT: Annotated[float, "A gradient below this share of the largest one is zero by construction"] = 1e-10

# Kinks and near ties
KINK_REACH: Annotated[float, "How many times its usual movement a value may lie from a kink, and cross it"] = 6
STRAY_VALUES: Annotated[float, "The ties that the draws may miss, as a share of the values that they changed"] = 0.25
STRAY_INTEGERS: Annotated[float, "The same for integers"] = 0.02
MOST_STRAYS: Annotated[float, "Either, as a share of the whole tensor"] = 0.01
SIZE_OVER_DRAWS: Annotated[float, "The change of a result's size, as a multiple of the largest in the draws"] = 3

# Further calls of the kernel
CLEARLY_WORSE: Annotated[float, "The factor by which a further call must be worse than the first one to count"] = 2
OTHER_ORDER: Annotated[float, "The further factor for another batch, which may be summed in another order"] = 2
OTHER_VALUES: Annotated[float, "The further factor for a call with other values. A stale value is off by far more"] = 4
POISONED_PLACES: Annotated[int, "At how many of three places a NaN or an infinity must be lost, or change sign"] = 2
NEAR_ITS_LIMIT: Annotated[float, "The share by which a finite answer to an infinity may miss the true limit"] = 0.02
SAME_DRAW: Annotated[float, "The correlation from which a random kernel draws what its reference draws"] = 0.9

# Decoys
SURELY_WRONG: Annotated[float, "Moved rows are a decoy if they are off by so many spacings of the precision"] = 16
