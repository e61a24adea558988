"""Build samplers over arrays of lengths, and run all their ranks in one process."""

from shardio.sampling.constraints import BatchConstraints, LengthBudget
from shardio.sampling.sampler import BatchSampler, SamplerState
from shardio.sampling.shuffle import BlockShuffle

SAMPLE_RATE = 16000


def create_budget_constraints(world_size, max_frames, quadratic_length=None, **settings):
    budget = LengthBudget("audio", max_frames, quadratic_length)
    return BatchConstraints(world_size=world_size, budgets=(budget,), **settings)


def create_sampler(lengths, constraints, buffer_size=10_000, block_size=None, shuffle=True, filter_mask=None, seed=0):
    """Return a sampler over samples whose audio has `lengths`."""
    block_shuffle = BlockShuffle(len(lengths), filter_mask, seed, shuffle)
    block_size = block_size or block_shuffle.choose_block_size(int(lengths.sum()), buffer_size, constraints.world_size)

    def compute_lengths(epoch, sample_ids):
        return {"audio": lengths[sample_ids]}

    return BatchSampler(block_shuffle, compute_lengths, buffer_size, block_size, constraints)


def iterate_steps(sampler, state=None):
    """Yield the batches of all ranks for each step, from `state` to the end of its epoch."""
    ranks = range(sampler.constraints.world_size)
    for cursor in sampler.iterate_buffers(state or SamplerState(0)):
        yield from zip(*(sampler.iterate_batches(cursor, rank) for rank in ranks), strict=True)


def list_batches(steps):
    return [batch for step in steps for batch in step]


def list_non_repeat_ids(steps):
    batches = [batch for batch in list_batches(steps) if not batch.is_repeat]
    return [sample_id for batch in batches for sample_id in batch.sample_ids.tolist()]
