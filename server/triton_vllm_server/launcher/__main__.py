from triton_vllm_server.launcher.cli import main

raise SystemExit(main())
