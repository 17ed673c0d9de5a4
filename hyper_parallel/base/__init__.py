"""What every layer shares: errors, element types, containers and the interface to a framework."""

from hyper_parallel.base.cache import BoundedCache, InternTable, cached_property
from hyper_parallel.base.callers import InheritedVar
from hyper_parallel.base.dtypes import DType, dtype_named
from hyper_parallel.base.errors import ArgumentError, FallbackWarning, LayoutError, install_command, name_the_call
from hyper_parallel.base.framework import (
    Array,
    ArraysFunction,
    Framework,
    Index,
    Kernel,
    Layer,
    Piece,
    find_framework,
    framework_named,
    framework_of,
    import_all,
    is_array,
    outer_index,
)
