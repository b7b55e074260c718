"""The search for the cheapest caching policy of each workload, and plans, which store its result.

pipeline    the entry point: `search_policies` runs the steps below on each workload
workloads   groups calls by model, API and static prefix; `sampling` bounds the size of a search
evaluator   replays a workload under a policy and returns its `costs`; `rewrites` builds its changed prompts
strategies  propose candidate policies, one strategy for each kind of fix
search      selects the cheapest candidate on the training calls
validation  splits that policy into `fixes` and checks each on the holdout calls
faults      adds the fixes that no replay can price, at the cost of their misses; `agents` those of coding agents
decisions   prices the changes that stay outside the plan
lower_bound the least that any policy could cost
savings     sums what each fix saves on each group of calls; `projection` extends that to the next 30 days
recipes     turns a fix into code or settings for the user's client
plan        the stored form of the policies; `requests` applies a plan to a request body
"""
