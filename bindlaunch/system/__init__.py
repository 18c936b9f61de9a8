"""What planning and launching both ask of this host: system calls, binding, programs and the ranks' folders."""
