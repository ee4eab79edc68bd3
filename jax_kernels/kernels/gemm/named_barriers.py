"""The numbers of a block's 16 named barriers, for every part of a GEMM kernel. Barrier 0 is `ptx.sync_block`'s."""

# Split K: all consumers have stored their partial sums, and before that, all threads are done with the stages.
PARTIAL_SUMS_STORED, STAGES_FREE = 1, 2
# An epilogue's own, one for each group of consumers that shares a tile. Such an epilogue rules out splitting K.
EPILOGUE = 1
# One for each of two consumers that take turns within a tile's main loop.
MAIN_LOOP_TURN = 3
# One for the four warps of each consumer, of which there are up to four.
CONSUMER = 5
