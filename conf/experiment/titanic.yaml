# A submission to Kaggle's Titanic competition. RESULT
#   tpuexp experiment=titanic out=titanic_run
#   tpuexp predict titanic_run titanic/test.csv -o submission.csv
problem:
  name: table
  path: titanic/train.csv
  target: Survived
  metric: accuracy  # what the competition scores
