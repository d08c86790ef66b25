"""Calibrated int8 rounding of one weight matrix."""

import numpy as np

from fastk.export.rounding import MAX_WEIGHT, InputStatistics, quantize_matrix


def test_calibration_halves_error_of_nearest_rounding():
    rng = np.random.default_rng(0)
    mixing = rng.normal(size=(40, 200)) * rng.lognormal(size=200)
    calibration_rows, test_rows = np.float32(rng.normal(size=(2, 2000, 40)) @ mixing + 5)
    matrix = np.float32(rng.normal(size=(200, 30)))
    statistics = InputStatistics(200)
    statistics.add_rows(calibration_rows)

    quantized = quantize_matrix(matrix, statistics)
    pair_sums = quantized.weights.astype(int).reshape(-1, 2, 30).sum(axis=1)
    assert 255 * np.abs(pair_sums).max() < 2**15

    scaled_rows = (test_rows - quantized.mean) * quantized.input_scale
    calibrated = scaled_rows @ (quantized.weights * quantized.weight_scale) + quantized.bias
    step = np.abs(matrix).max(axis=0) / MAX_WEIGHT
    nearest = test_rows @ (np.round(matrix / step) * step)
    expected = test_rows @ matrix
    assert np.abs(calibrated - expected).mean() < np.abs(nearest - expected).mean() / 2
