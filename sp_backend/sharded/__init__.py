"""A tensor whose tokens are split over ranks, for code that was written for one device.

sharding   which rank owns each token
tensor     the tensor, which gathers for any operator that has no rule
views      whether a view of the whole is also a view of each rank's share
rules      the operators that need no gather
attention  attention over split tokens
heads      moving between a split by token and a split by head
few_queries  attention from a few whole queries, to which no key travels
observer   reports gathers to whoever runs the model

It is for inference: there are no gradients. All ranks must apply the same operators in the same order.
"""

from wan_sp.sp_backend.sharded import attention, rules  # noqa: F401 - they register their operators
