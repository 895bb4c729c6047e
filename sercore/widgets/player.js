// The front end of player.py.

function isInViewport(element) {
  const { top, bottom, height } = element.getBoundingClientRect();
  return height > 0 && bottom > 0 && top < window.innerHeight;
}

export default () => {
  // The audio element of each view that displays this player.
  const audioElements = new Set();
  let lastUsedAudio;

  function render({ model, el }) {
    el.classList.add("sercore", "sercore-player");
    el.innerHTML = `<audio controls></audio><p role="alert"></p>`;
    const [audio, message] = el.children;
    audioElements.add(audio);

    const loadTrack = () => {
      const { audio: bytes, error } = model.get("track");
      URL.revokeObjectURL(audio.src);
      if (bytes.byteLength) {
        audio.src = URL.createObjectURL(new Blob([bytes]));
      } else {
        audio.removeAttribute("src");
        audio.load();
      }
      audio.hidden = Boolean(error);
      message.textContent = error;
    };
    model.on("change:track", () => {
      loadTrack();
      const candidates = [lastUsedAudio, ...audioElements].filter((item) => audioElements.has(item));
      const isActive = audio === (candidates.find(isInViewport) ?? candidates[0]);
      // The promise is rejected if another track is loaded first.
      if (isActive && audio.src && !model.get("track").is_placeholder) audio.play().catch(() => {});
    });
    audio.addEventListener("play", () => {
      lastUsedAudio = audio;
      if (model.get("track").is_placeholder) {
        audio.pause();
        model.send({ event: "play" });
      }
    });
    // The native controls consume key presses, so after a mouse click they release the focus.
    el.tabIndex = -1;
    for (const type of ["play", "pause"]) {
      audio.addEventListener(type, () => {
        const wasClicked = audio === document.activeElement && audio.matches(":hover");
        if (wasClicked) el.focus({ preventScroll: true });
      });
    }
    loadTrack();

    return () => {
      audioElements.delete(audio);
      audio.pause();
      URL.revokeObjectURL(audio.src);
    };
  }

  return { render };
};
