"""The numbers of a block's 16 named barriers, for every part of a GEMM kernel. Barrier 0 is `ptx.sync_block`'s."""

# Split K: all consumers have stored their partial sums, and before that, all threads are done with the stages.
PARTIAL_SUMS_STORED, STAGES_FREE = 1, 2
# The first of an epilogue's barriers, one for each group of consumers that shares a tile. They have the numbers above,
# so an epilogue that uses them rules out splitting K.
EPILOGUE = 1
# The first of two barriers, one for each of the consumers that take turns within a tile's main loop.
MAIN_LOOP_TURN = 3
# The first of up to four barriers, each of which synchronises the four warps of one consumer.
CONSUMER = 5
# The first of two barriers, one for each group of consumers that shares a tile, once they have rewritten a stage.
STAGE_REWRITTEN = 9
