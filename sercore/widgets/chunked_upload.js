// The front end of chunked_upload.py.

const CHUNK_BYTES = 1 << 20;

/** Send one chunk, and resolve to the kernel's reply. */
function sendChunk(model, header, chunk) {
  return new Promise((resolve) => {
    const handleReply = (reply) => {
      if (reply.upload_id !== header.upload_id) return;
      model.off("msg:custom", handleReply);
      resolve(reply);
    };
    model.on("msg:custom", handleReply);
    model.send(header, undefined, [chunk]);
  });
}

/** Upload `file`, calling `showProgress` with the bytes sent so far, until `signal` aborts. */
async function uploadFile(model, file, signal, showProgress) {
  const header = { upload_id: String(Math.random()), name: file.name, size: file.size };
  let offset = 0;
  do {
    const chunk = await file.slice(offset, offset + CHUNK_BYTES).arrayBuffer();
    signal.throwIfAborted();
    showProgress(offset + chunk.byteLength);
    const { error } = await sendChunk(model, { ...header, offset }, chunk);
    signal.throwIfAborted();
    if (error) throw new Error(error);
    offset += CHUNK_BYTES;
  } while (offset < file.size);
}

/** Record the microphone until `stopSignal` aborts or the device ends, and resolve to a file. */
async function recordMicrophone(stopSignal, onStart) {
  if (!window.isSecureContext) throw new Error("the page must be on localhost or HTTPS");
  // These filters change the loudness and spectrum of speech, which carry emotion.
  const audio = { autoGainControl: false, echoCancellation: false, noiseSuppression: false };
  const stream = await navigator.mediaDevices.getUserMedia({ audio });
  try {
    if (stopSignal.aborted) throw new Error("it was stopped before it started");
    const recorder = new MediaRecorder(stream);
    stopSignal.addEventListener("abort", () => recorder.stop());
    const { data } = await new Promise((resolve) => {
      recorder.addEventListener("start", onStart);
      recorder.addEventListener("dataavailable", resolve);
      recorder.start();
    });
    return new File([data], "the recording", { type: data.type });
  } finally {
    for (const track of stream.getTracks()) track.stop();
  }
}

function render({ model, el }) {
  el.classList.add("sercore-upload");
  el.innerHTML = `
    <button type="button" class="jupyter-button">Upload audio</button>
    <button type="button" class="jupyter-button">Record</button>
    <input type="file" hidden><progress></progress><span role="status"></span>`;
  const [uploadButton, recordButton, input, progress, status] = el.children;
  input.accept = model.get("accept");
  const showState = (state, text) => {
    el.dataset.state = state;
    status.textContent = text;
  };

  // No button is ever disabled: a new upload replaces one that has stalled.
  let uploadController, recordController;
  const sendFile = async (file) => {
    uploadController?.abort();
    const { signal } = (uploadController = new AbortController());
    const showProgress = (sentBytes) => {
      if (sentBytes < file.size) {
        progress.value = sentBytes / file.size;
        const [sent, total] = [sentBytes, file.size].map((bytes) => (bytes / 1e6).toFixed(1));
        showState("busy", `Uploading ${file.name}: ${sent} of ${total} MB`);
      } else {
        progress.removeAttribute("value");
        showState("busy", `Processing ${file.name}…`);
      }
    };
    try {
      await uploadFile(model, file, signal, showProgress);
      showState("done", file.name);
    } catch (error) {
      if (!signal.aborted) showState("failed", error.message);
    }
  };

  uploadButton.addEventListener("click", () => input.click());
  input.addEventListener("change", () => {
    const [file] = input.files;
    if (!file) return;
    input.value = ""; // Choosing the same file again must fire another change event.
    sendFile(file);
  });
  recordButton.addEventListener("click", async () => {
    if (recordController) return recordController.abort();
    recordController = new AbortController();
    recordButton.textContent = "Stop";
    try {
      const showRecording = () => showState("recording", "Recording…");
      sendFile(await recordMicrophone(recordController.signal, showRecording));
    } catch (error) {
      showState("failed", `Cannot record: ${error.message}.`);
    } finally {
      recordController = undefined;
      recordButton.textContent = "Record";
    }
  });
  // Removing the view releases the microphone.
  return () => recordController?.abort();
}

export default { render };
