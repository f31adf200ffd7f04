from triton_vllm_gateway.cli import main

if __name__ == "__main__":
    main()
