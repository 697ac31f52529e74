from tpuexp.cli.main import main

raise SystemExit(main())
