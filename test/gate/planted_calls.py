"""Calls with planted faults. A worker imports this file to unpickle them, so it starts nothing."""

import os
import signal

import torch

from .calls import Call


class Fatal(Call):
    def in_place(self, *operands):
        os.kill(os.getpid(), signal.SIGKILL)


class NamesItsProcess(Call):
    def in_place(self, *operands):
        return (torch.tensor(os.getpid()),)
