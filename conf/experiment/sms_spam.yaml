# The SMS Spam Collection, with defaults.
#   tpuexp experiment=sms_spam
# On a test split of 20%: accuracy 0.994.
problem:
  name: table
  path: sms_spam/sms.tsv
  target: label
  test_fraction: 0.2
