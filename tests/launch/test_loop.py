import os

from bindlaunch.launch.loop import NEVER, Loop


def test_a_descriptor_that_was_ready_wakes_no_later_one_with_its_number():
    loop, called = Loop(), []
    (first, _), (second, _), (empty, _) = pipes = [os.pipe() for _ in range(3)]

    def replace_the_second():
        loop.forget(second)
        os.dup2(empty, second)
        loop.watch(second, lambda: called.append("the new one, whose read would block"))

    loop.watch(first, replace_the_second)
    loop.watch(second, lambda: called.append("the old one"))
    for _, end in pipes[:2]:
        os.write(end, b"x")
    loop.step(NEVER)
    for descriptor in sum(pipes, ()):
        os.close(descriptor)
    assert not called
