"""A request's state follows its last token from column to column."""

import itertools

import numpy as np
import torch

from hybridstate.integrations.vllm import blocks

#: Two groups and four rows. A block's number is 100 × group + 10 × row + column + 1.
TABLES = [100 * group + 10 * torch.arange(4)[:, None] + torch.arange(1, 4) for group in range(2)]


def test_rows_stay_move_on_go_back_and_start():
    ends, old_columns = torch.tensor([64, 65, 128, 70]), torch.tensor([0, 0, 2, -1])
    places, move, columns = blocks.advance(TABLES, ends, old_columns, 64)
    assert columns.tolist() == [0, 1, 1, 1]
    assert places.blocks.tolist() == [[1, 12, 22, 32], [101, 112, 122, 132]]
    assert move.mask.tolist() == [False, True, True, False]
    assert move.sources[:, 1:3].tolist() == [[11, 23], [111, 123]]
    # A step never reaches the length 0, so the first column asks for no checkpoint.
    assert places.lengths_before.tolist() == [0, 64, 64, 64]
    assert places.blocks_before[:, 1:].tolist() == [[11, 21, 31], [111, 121, 131]]


def test_the_host_foresees_every_change_of_column():
    for start, width in itertools.product(range(8), range(1, 5)):
        old = torch.tensor([(start - 1) // 4])
        new = blocks.advance(TABLES, torch.tensor([start + width]), old, 4)[2]
        beside_one_that_stays = np.array([1, start]), np.array([1, width])
        assert blocks.any_enters_a_column(*beside_one_that_stays, 4) == bool(new != old)


def test_padding_stays_within_its_own_row():
    places, _, _ = blocks.advance(TABLES, torch.tensor([0]), torch.tensor([2]), 64)
    assert places.blocks.tolist() == places.blocks_before.tolist() == [[1], [101]]


def test_without_prefix_caching_there_is_one_column():
    assert blocks.only_blocks(TABLES, 2).blocks.tolist() == [[1, 11], [101, 111]]
