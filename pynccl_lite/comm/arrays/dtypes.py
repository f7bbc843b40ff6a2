"""NumPy's dtype for each of NCCL's. It stands apart because NumPy is slow to import."""

import ml_dtypes
import numpy as np

from ...nccl import DataType

DTYPES = {dtype: np.dtype(getattr(ml_dtypes, dtype.name, dtype.name)) for dtype in DataType}
