# Hourly bike rentals, a day ahead, from each midnight of the last 28 days. The weather is known.
#   tpuexp experiment=bike_sharing
problem:
  name: forecast
  path: bike_sharing/hour.csv
  target: cnt
  time: [dteday, hr]
  horizon: 24
  known: [holiday, workingday, weathersit, temp, atemp, hum, windspeed]
  inputs: []  # casual and registered add up to the target
  backtests: 28
