# Melbourne's minimum temperature on the next day. RESULT
#   tpuexp experiment=temperatures
problem:
  name: forecast
  path: temperatures/daily-min-temperatures.csv
  target: Temp
  test_fraction: 0.2
