# The last 8 weeks of orange juice sales in 913 series. Prices and promotions are known.
#   tpuexp experiment=store_sales
problem:
  name: forecast
  path: store_sales/sales.csv
  target: sales
  group: [store, brand]
  horizon: 8
  known: [price, deal, feat]
  backtests: 1
