# The SMS Spam Collection, with defaults. RESULT
#   tpuexp experiment=sms_spam
problem:
  name: table
  path: sms_spam/sms.tsv
  target: label
  test_fraction: 0.2
