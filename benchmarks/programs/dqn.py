"""Train a double DQN to balance a pole on a cart, with a replay buffer and a target network."""

import math
import os
import random
import sys
import tempfile
from collections import deque

import numpy as np
import torch
import torch.nn as nn
import torch.nn.functional as F
import torch.optim as optim
from torch.distributions import Categorical

BATCH, GAMMA, TAU, MAX_LENGTH = 64, 0.98, 0.02, 200
device = torch.device("cuda" if torch.cuda.is_available() else "cpu")


class CartPole:
    def reset(self) -> np.ndarray:
        self.state, self.length = np.random.uniform(-0.05, 0.05, 4), 0
        return self.state

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool]:
        _, speed, angle, spin = self.state
        sin, cos = math.sin(angle), math.cos(angle)
        push = ((10.0 if action else -10.0) + 0.05 * spin**2 * sin) / 1.1
        angular = (9.8 * sin - cos * push) / (2 / 3 - 0.05 * cos**2 / 1.1)
        self.state = self.state + 0.02 * np.array([speed, push - 0.05 * angular * cos / 1.1, spin, angular])
        self.length += 1
        fell = bool(abs(self.state[0]) > 2.4 or abs(self.state[2]) > 0.21)
        return self.state, 1.0, fell, self.length >= MAX_LENGTH


class ReplayBuffer:
    def __init__(self, capacity: int) -> None:
        self.items = deque(maxlen=capacity)

    def push(self, state: np.ndarray, action: int, reward: float, next_state: np.ndarray, done: bool) -> None:
        self.items.append((state, action, reward, next_state, done))

    def sample(self, count: int) -> tuple[torch.Tensor, ...]:
        states, actions, rewards, next_states, dones = zip(*random.sample(self.items, count), strict=True)
        return (
            torch.from_numpy(np.stack(states)).float().to(device),
            torch.LongTensor(actions).to(device),
            torch.FloatTensor(rewards).to(device),
            torch.from_numpy(np.stack(next_states)).float().to(device),
            torch.tensor(dones, dtype=torch.bool, device=device),
        )


class QNetwork(nn.Module):
    def __init__(self, hidden: int = 128) -> None:
        super().__init__()
        self.body = nn.Sequential(nn.Linear(4, hidden), nn.ReLU(), nn.Linear(hidden, hidden), nn.ReLU())
        self.value, self.advantage = nn.Linear(hidden, 1), nn.Linear(hidden, 2)
        for layer in self.body[::2]:
            nn.init.orthogonal_(layer.weight, gain=nn.init.calculate_gain("relu"))
            nn.init.constant_(layer.bias, 0.0)

    def forward(self, state: torch.Tensor) -> torch.Tensor:
        features = self.body(state)
        advantage = self.advantage(features)
        return self.value(features) + advantage - advantage.mean(dim=-1, keepdim=True)

    @torch.no_grad()
    def act(self, state: np.ndarray, temperature: float = 0.0) -> int:
        q = self(torch.as_tensor(state, dtype=torch.float32, device=device).unsqueeze(0))
        return (Categorical(logits=q / temperature).sample() if temperature else q.argmax(dim=1)).item()


def update(policy: QNetwork, target: QNetwork, optimizer: optim.Optimizer, buffer: ReplayBuffer) -> float:
    states, actions, rewards, next_states, dones = buffer.sample(BATCH)
    with torch.no_grad():
        best = policy(next_states).max(dim=1, keepdim=True)[1]
        expected = rewards + GAMMA * target(next_states).gather(1, best).squeeze(1) * ~dones
    loss = F.smooth_l1_loss(policy(states).gather(1, actions.unsqueeze(1)).squeeze(1), expected)
    optimizer.zero_grad()
    loss.backward()
    nn.utils.clip_grad_value_(policy.parameters(), 10.0)
    optimizer.step()
    for slow, fast in zip(target.parameters(), policy.parameters(), strict=True):
        slow.data.copy_(TAU * fast.data + (1 - TAU) * slow.data)
    return loss.item()


def play(policy: QNetwork) -> float:
    env, total, fell, timed_out = CartPole(), 0.0, False, False
    state = env.reset()
    while not (fell or timed_out):
        state, reward, fell, timed_out = env.step(policy.act(state))
        total += reward
    return total


def main() -> None:
    steps = int(sys.argv[1]) if len(sys.argv) > 1 else 8000
    random.seed(0)
    np.random.seed(0)
    torch.manual_seed(0)
    policy, target = QNetwork().to(device), QNetwork().to(device).eval()
    target.load_state_dict(policy.state_dict())
    optimizer = optim.RMSprop(policy.parameters(), lr=5e-4, alpha=0.95, eps=1e-5)
    scheduler = optim.lr_scheduler.StepLR(optimizer, step_size=max(1, steps // 3), gamma=0.5)
    env, buffer = CartPole(), ReplayBuffer(10_000)

    # Steps up to 0 fill the buffer at random. Each later step records the return of the last finished episode.
    state, total, last_return, returns, tenth = env.reset(), 0.0, 0.0, [], max(1, steps // 10)
    for step in range(-500, steps + 1):
        epsilon = max(0.02, 1 - 3 * step / steps)
        action = random.randrange(2) if random.random() < epsilon else policy.act(state, temperature=0.01)
        next_state, reward, fell, timed_out = env.step(action)
        buffer.push(state, action, reward, next_state, fell)
        state, total = next_state, total + reward
        if fell or timed_out:
            state, total, last_return = env.reset(), 0.0, total
        if step > 0:
            loss = update(policy, target, optimizer, buffer)
            scheduler.step()
            returns.append(last_return)
            if step % tenth == 0:
                print(f"step {step}: return {np.mean(returns[-tenth:]):.1f}, loss {loss:.4f}, epsilon {epsilon:.2f}")

    with tempfile.TemporaryDirectory() as directory:
        path = os.path.join(directory, "policy.pt")
        torch.save(policy.state_dict(), path)
        target.load_state_dict(torch.load(path, map_location="cpu"))
    print(f"restored greedy policy: mean return {np.mean([play(target) for _ in range(5)]):.1f}")
    print(f"return {np.mean(returns[:tenth]):.1f} -> {np.mean(returns[-tenth:]):.1f}")


if __name__ == "__main__":
    main()
