# Few epochs at a high rate.
defaults: [tabular]
learning_rate: 0.03
epochs: 5
