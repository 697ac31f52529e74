# Melbourne's minimum temperature on the next day.
#   tpuexp experiment=temperatures
# On the last 20%: MAE 1.76.
problem:
  name: forecast
  path: temperatures/daily-min-temperatures.csv
  target: Temp
  test_fraction: 0.2
