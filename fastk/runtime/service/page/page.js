// The page uses only the service's public routes. Text is always set as text, never as HTML.
import { enableChallenge } from "./challenge.js";
import { REQUEST_TIMEOUT_MS, captureFrame, createElement, getElement, openCamera, sendRequest, setText } from "./common.js";

const TITLES = {
  live: "Live", spoof: "Spoof", retry: "Try again", no_face: "No face", error: "Not judged",
  pending: "Checking…", off: "Off", waiting: "Waiting", ignored: "Ignored",
};
const FRAME_INTERVAL_MS = 66;
const MAX_RESULT_COUNT = 200;
// A decision is displayed until the next answer is overdue, by the measured interval of answers.
const MIN_DISPLAY_MS = 1000;
const MAX_LIVE_DISPLAY_MS = 2000;
const PHOTO_TIMEOUT_MS = 20_000;
const VIDEO_TIMEOUT_MS = 120_000;
const UPLOAD_MS_PER_BYTE = 0.008; // added to a file's timeout: a link of 1 Mbit/s

const formatPercent = (part, whole) => `${(100 * part) / whole}%`;
const getArea = (face) => face.box[2] * face.box[3];
const getFaceLabel = (face) => (face.ignored ? "ignored" : face.label ?? "pending");
let service; // the answer of v1/model

function showModel(name, threshold) {
  getElement("model").textContent = `Model: ${name}. A face is live from a score of ${threshold.toFixed(3)} up.`;
}

function drawBoxes(view, faces, frameWidth, frameHeight) {
  const isMirrored = view.classList.contains("mirrored");
  view.querySelectorAll(".box").forEach((box) => box.remove());
  for (const face of faces) {
    const [x, y, width, height] = face.box;
    const left = isMirrored ? frameWidth - x - width : x;
    const style = {
      left: formatPercent(left, frameWidth), top: formatPercent(y, frameHeight),
      width: formatPercent(width, frameWidth), height: formatPercent(height, frameHeight),
    };
    const className = left + width / 2 > frameWidth / 2 ? "box right-half" : "box";
    const label = getFaceLabel(face);
    const text = createElement("span", {}, `${face.face}: ${TITLES[label]}`);
    view.append(createElement("div", { className, label, style }, text));
  }
}

function describeFace({ ignored, reason, score }) {
  if (ignored) return ", since it is too small to be recognised beside the largest face";
  if (reason) return ` (${reason.replaceAll("_", " ")})`;
  return score == null ? "" : `, score ${score.toFixed(2)}`;
}

function createFaceItem(face) {
  const label = getFaceLabel(face);
  return createElement("li", { label }, `Face ${face.face}: `, createElement("b", {}, TITLES[label]), describeFace(face));
}

// The camera

const video = document.querySelector("video");
let camera, displayTimer;

function showCameraState(label, advice = "", faces = [], width = 1, height = 1) {
  getElement("camera").dataset.label = label;
  setText("verdict", TITLES[label]);
  setText("advice", advice);
  getElement("faces").replaceChildren(...faces.map(createFaceItem));
  drawBoxes(getElement("view"), faces, width, height);
}

// Returns the label that it displays.
function showFrameAnswer(answer, width, height) {
  if (answer.error) {
    showCameraState("error", answer.error);
    return "error";
  }
  const [largest] = answer.faces.toSorted((a, b) => getArea(b) - getArea(a));
  const reason = largest ? largest.reason : answer.reason;
  let label = reason ? "retry" : "no_face";
  if (largest) label = getFaceLabel(largest);
  showModel(answer.model, answer.threshold);
  showCameraState(label, service.advice[reason] ?? `By ${answer.model}.`, answer.faces, width, height);
  return label;
}

async function streamFrames(mediaStream) {
  const canvas = createElement("canvas");
  const path = `v1/streams/${crypto.randomUUID()}`;
  while (camera === mediaStream) {
    const startTime = performance.now();
    const pause = new Promise((resolve) => setTimeout(resolve, FRAME_INTERVAL_MS));
    const frame = await captureFrame(video, canvas);
    if (!frame || camera !== mediaStream) continue;
    const answer = await sendRequest(path, REQUEST_TIMEOUT_MS, { file: frame, fileName: "frame.jpg" });
    if (camera !== mediaStream) return;
    const label = showFrameAnswer(answer, canvas.width, canvas.height);
    let displayMs = Math.max(MIN_DISPLAY_MS, 2 * (performance.now() - startTime));
    if (label === "live") displayMs = Math.min(displayMs, MAX_LIVE_DISPLAY_MS);
    clearTimeout(displayTimer);
    displayTimer = setTimeout(showCameraState, displayMs, "waiting", "The camera or the service has paused.");
    await pause;
  }
}

function stopCamera(advice) {
  camera?.getTracks().forEach((track) => track.stop());
  camera = video.srcObject = null;
  clearTimeout(displayTimer);
  getElement("view").hidden = true;
  getElement("toggle").textContent = "Start the camera";
  showCameraState("off", advice);
}

async function toggleCamera() {
  const button = getElement("toggle");
  if (button.ariaDisabled === "true") return;
  if (camera) return stopCamera();
  button.ariaDisabled = "true"; // `disabled` would drop the keyboard focus
  try {
    camera = video.srcObject = await openCamera();
    camera.getTracks()[0].onended = () => stopCamera("The camera was disconnected.");
    getElement("view").hidden = false;
    button.textContent = "Stop the camera";
    showCameraState("pending");
    await video.play();
    streamFrames(camera);
  } catch (error) {
    stopCamera(error.message);
  }
  button.ariaDisabled = "false";
}

// Files

function createPhotoView({ faces, preview }) {
  const image = createElement("img", { src: preview.url, alt: "The faces that were judged" });
  const view = createElement("div", { className: "view" }, image);
  const numberedFaces = faces.map((face, index) => ({ ...face, face: index + 1 }));
  drawBoxes(view, numberedFaces, preview.width, preview.height);
  return [createElement("ul", { className: "faces" }, ...numberedFaces.map(createFaceItem)), view];
}

function createScoreChart({ faces: allFaces, threshold }) {
  const faces = allFaces.filter((face) => !face.ignored);
  const scores = faces.map((face) => face.score);
  const lastFrame = faces.at(-1).frame;
  const low = Math.floor(Math.min(threshold - 2, ...scores));
  const high = Math.ceil(Math.max(threshold + 2, ...scores));
  const getPosition = (score) => ({ bottom: formatPercent(score - low, high - low) });
  const belowCount = scores.filter((score) => score < threshold).length;
  const ignoredCount = allFaces.length - faces.length;
  const text = `Each face's score, from frame 0 to frame ${lastFrame}. ${belowCount} of ${faces.length} are below `
    + `the dashed threshold. They range from ${Math.min(...scores).toFixed(2)} to ${Math.max(...scores).toFixed(2)}.`
    + (ignoredCount ? ` ${ignoredCount} more are ignored, since they are too small to be recognised.` : "");
  const dots = faces.map(({ label, score, frame }) => createElement("i", {
    label,
    title: `Frame ${frame}: ${score.toFixed(2)}`,
    style: { ...getPosition(score), left: formatPercent(frame, lastFrame || 1) },
  }));
  const ticks = [low, high].map((score) => createElement("span", { style: getPosition(score) }, score));
  const line = createElement("hr", { style: getPosition(threshold) });
  const chart = createElement("div", { className: "chart", ariaHidden: "true" }, line, ...ticks, ...dots);
  return [chart, createElement("p", {}, text)];
}

function describeAnswer({ label, error, reason, score, threshold }, file) {
  if (label === "pending") return "";
  if (error) return error.replace(`${file.name}: `, "The file was refused: ");
  if (reason) return service.advice[reason];
  if (score == null) return "No face was found.";
  const relation = label === "live" ? "at or above" : "below";
  return `Score ${score.toFixed(3)}, ${relation} the threshold ${threshold.toFixed(3)}.`;
}

function fillCard(card, file, answer) {
  card.dataset.label = answer.label;
  card.replaceChildren(
    createElement("p", { className: "name" }, file.name),
    createElement("p", { className: "verdict" }, TITLES[answer.label]),
    createElement("p", { className: "detail" }, describeAnswer(answer, file)),
  );
  if (answer.faces?.length) card.append(...(answer.preview ? createPhotoView(answer) : createScoreChart(answer)));
  if (answer.model) {
    card.append(createElement("p", { className: "note" }, `Model: ${answer.model}`));
    showModel(answer.model, answer.threshold);
  }
}

async function predictFile(file) {
  if (file.size > service.limits.bytes) {
    return { label: "error", error: `The file is over ${service.limits.bytes / 1e6} MB.` };
  }
  const processingMs = file.type.startsWith("image/") ? PHOTO_TIMEOUT_MS : VIDEO_TIMEOUT_MS;
  return sendRequest("v1/predict?preview=true", processingMs + UPLOAD_MS_PER_BYTE * file.size, { file, fileName: file.name });
}

let uploadQueue = Promise.resolve(); // one at a time, so that many files never fill the service's queue

function enqueueFiles(files) {
  [...getElement("results").children].slice(MAX_RESULT_COUNT).forEach((card) => card.remove());
  const cards = [...files].map((file) => {
    const card = createElement("article", { className: "card" });
    fillCard(card, file, { label: "pending" });
    uploadQueue = uploadQueue.then(async () => fillCard(card, file, await predictFile(file))).catch(reportError);
    return card;
  });
  getElement("results").prepend(...cards);
}

service = await sendRequest("v1/model", REQUEST_TIMEOUT_MS);
if (service.error) {
  getElement("model").textContent = service.error;
} else {
  const { bytes, pixels, seconds } = service.limits;
  showModel(service.name, service.threshold);
  getElement("limits").textContent = `Each up to ${bytes / 1e6} MB, ${pixels / 1e6} megapixels and ${seconds} seconds. No file is kept.`;
  enableChallenge(service.advice, () => camera && stopCamera());
  getElement("toggle").onclick = toggleCamera;
  getElement("files").onchange = ({ target }) => { enqueueFiles(target.files); target.value = ""; };
  document.ondragover = (event) => event.preventDefault();
  document.ondrop = (event) => { event.preventDefault(); enqueueFiles(event.dataTransfer.files); };
  getElement("toggle").disabled = getElement("files").disabled = false;
}
