"""Fourier transforms."""

from helpers.table import opinfos, table

test_table = table(opinfos("fft.ihfft2 fft.ihfftn istft stft"))
