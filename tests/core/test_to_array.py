"""Columns copied to and from arrays, whatever their length and memory layout."""

from array import array

import polars as pl
import pytest
from polars.testing import assert_series_equal

from cachebill.core.calls import from_array, to_array


@pytest.mark.parametrize("dtype", [pl.UInt8, pl.Int32, pl.UInt32, pl.Int64, pl.UInt64, pl.Float64])
@pytest.mark.parametrize("row_count", [0, 1, 63, 64, 1000, 250_001])
def test_to_array_equals_list_for_any_length_and_layout(row_count, dtype):
    column = (pl.int_range(row_count, eager=True) % 251).cast(dtype)
    with_validity_bitmap = pl.concat([column, column.clear(1)]).rechunk()[:row_count]
    for variant in (column, column[3:], pl.concat([column, column], rechunk=False), with_validity_bitmap):
        assert to_array(variant).tolist() == variant.to_list()


@pytest.mark.parametrize(("type_code", "dtype"), [("i", pl.Int32), ("i", pl.UInt32), ("i", pl.Int64)])
@pytest.mark.parametrize("row_count", [0, 1, 10_001, 2**17, 2**17 + 1])
def test_from_array_equals_series_for_any_length(row_count, type_code, dtype):
    values = array(type_code, range(7, row_count + 7))
    assert_series_equal(from_array(values, dtype), pl.Series(values.tolist(), dtype=dtype))
