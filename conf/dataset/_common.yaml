groups: null  # columns whose intersections are the groups
group_probabilities: null  # in their place, one column of probabilities for each group
bands: null  # cut a numeric group or target at these values, as in {age: [40]}
protected: null  # the group that the matching tasks compare with the population
use_groups: false  # let the model see the group
min_group_size: null  # smaller groups are merged
split: null  # a column that says train, val or test; or their shares, such as [0.8,0,0.2]
weight: null  # a column of row weights
