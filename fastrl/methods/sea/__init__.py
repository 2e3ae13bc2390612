"""SEA: online DPO as a duelling bandit, which picks the pairs that are worth a query to the judge."""
