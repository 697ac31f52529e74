# A submission to Kaggle's Titanic competition.
#   tpuexp experiment=titanic out=titanic_run
#   tpuexp predict titanic_run titanic/test.csv -o submission.csv
# It has PassengerId and Survived for all 418 passengers.
problem:
  name: table
  path: titanic/train.csv
  target: Survived
  metric: accuracy  # what the competition scores
