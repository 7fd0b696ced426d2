"""A split model whose ranks are threads of this process."""

from concurrent.futures import ThreadPoolExecutor
from unittest.mock import patch

from moespec.distributed import SplitModel, team
from support.ranks import Mailbox, ThreadEngine


class LeavingEngine(ThreadEngine):
    def abandon(self):
        self.mailbox.barrier.abort()


def on_ranks(folders, work):
    """What `work` returns for rank 0's model, and None for each other rank, or else the rank's exception."""
    mailbox = Mailbox(len(folders))

    def one_rank(rank):
        with SplitModel(folders[rank], LeavingEngine(mailbox, rank), threads=1) as model:
            return model.serve() if rank else work(model)

    with patch.object(team, "engine_for", lambda engine, _: engine), ThreadPoolExecutor(len(folders)) as pool:
        futures = [pool.submit(one_rank, rank) for rank in range(len(folders))]
    return [future.exception() or future.result() for future in futures]


def split_logits(folder, ranks, ids):
    logits, *others = on_ranks([folder] * ranks, lambda model: model.decoder(len(ids)).step(ids, keep=0))
    assert not isinstance(logits, Exception), logits
    assert others == [None] * (ranks - 1)
    return logits
